def test_parallel_calls_from_two_loops_all_complete(run_python):
    program = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, tensorflow as tf
        from fusetape import kernels, loops

        def increment(x, y):
            for index in range(len(x)):
                y[index] = x[index] + 1

        op = kernels.native_op(increment, lambda x: x, parallel=True)
        assert "numba" not in sys.modules

        def create_loop():
            counts = tf.Variable(np.zeros(8, "int64"))
            return loops.Loop(lambda: {"count": counts.assign(op(counts))[0]}, [counts])

        pair = [create_loop(), create_loop()]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda loop: loop.run(steps=500_000, report_every=500_000, verbose=0), pair))
        print({int(count) for loop in pair for count in loop.state[0].numpy()})
    """
    assert run_python(program, TF_NUM_INTRAOP_THREADS="4").stdout.strip() == "{500000}"


def test_edited_numba_overload_is_not_served_from_the_cache(run_python):
    program = """
        import os
        import numba.extending
        from fusetape import kernels

        FACTOR = int(os.environ["FACTOR"])

        @numba.extending.overload_method(numba.types.Array, "scale_first")
        def implement_method(x):
            return lambda x: FACTOR * x[0]

        def forward(x, y):
            y[0] = x.scale_first()

        print(int(kernels.native_op(forward, lambda x: x)([1])[0]))
    """
    assert [run_python(program, FACTOR=factor).stdout.strip() for factor in "23"] == ["2", "3"]
