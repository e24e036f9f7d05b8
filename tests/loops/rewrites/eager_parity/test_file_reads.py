import tensorflow as tf

from fusetape import loops


def test_file_with_constant_path_is_read_in_every_step(tmp_path):
    def read_rate():
        path = tf.strings.join([str(tmp_path), "/rate.txt"])
        return tf.strings.to_number(tf.io.read_file(path))

    loop = loops.Loop(read_rate)
    for rate in 1, 2:
        (tmp_path / "rate.txt").write_text(str(rate))
        assert loop.run_step() == rate
