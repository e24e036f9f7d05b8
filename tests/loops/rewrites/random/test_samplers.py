import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

CANDIDATE_SAMPLERS = {
    "log_uniform": tf.random.log_uniform_candidate_sampler,
    "uniform": tf.random.uniform_candidate_sampler,
}


@pytest.mark.slow
@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("name", CANDIDATE_SAMPLERS)
def test_candidate_sampler_is_reproducible_and_matches_eager_distribution(name, unique):
    def run_step():
        true_classes = tf.constant([[3]], tf.int64)
        ids, true_counts, sampled_counts = CANDIDATE_SAMPLERS[name](true_classes, 1, 8, unique, 20)
        return {
            "id": tf.cast(ids, tf.float32),
            "true_expected_count": true_counts,
            "sampled_expected_count": sampled_counts,
            "unique_count": tf.size(tf.unique(ids).y),
        }

    def compute_means():
        return loops.Loop(run_step, seed=1, jit_compile=False).run(steps=1000, report_every=1000)

    history = compute_means()
    assert history == compute_means()
    eager_results = [run_step() for _ in range(1000)]
    for key, means in history.items():
        expected_mean = np.mean([result[key] for result in eager_results])
        assert means == [pytest.approx(expected_mean, rel=0.04)]


def test_sampler_ops_follow_loop_seed():
    def run_step():
        ids, _, _ = tf.random.log_uniform_candidate_sampler(tf.constant([[3]], tf.int64), 1, 8, True, 20)
        begin, _, _ = tf.image.sample_distorted_bounding_box([99, 99, 3], [[[0.0, 0.0, 1.0, 1.0]]])
        return ids, begin

    def sample_with_seed(seed):
        outputs = loops.Loop(run_step, seed=seed, jit_compile=False).run_step()
        return [x.numpy().tolist() for x in outputs]

    ids, begin = sample_with_seed(0)
    assert len(set(ids)) == 8
    assert sample_with_seed(0) == [ids, begin]
    other_ids, other_begin = sample_with_seed(1)
    assert other_ids != ids and other_begin != begin
