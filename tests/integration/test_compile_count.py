def test_compiles_are_bounded(run_python):
    program = """
        import sys, keras, numpy as np
        from fusetape import layers, loops
        x = np.ones((1000, 4), "float32")
        for seed in range(3):
            model = layers.Sequential([layers.Dense(5, "relu"), layers.Dropout(0.1), layers.Dense(4)])
            trainer = loops.Trainer(model, "mse", keras.optimizers.Adam(), ["mae"], seed=seed)
            for example_count, epochs in [(100, 1), (100, 300), (68, 2)]:
                trainer.optimizer.learning_rate = 0.001 / epochs
                trainer.fit(x[:example_count], x[:example_count], epochs=epochs)
            for example_count in range(1, 1001, 1 + 50 * seed):
                trainer.predict(x[:example_count])
            print("MODEL DONE", file=sys.stderr, flush=True)
        for width in 4, 2048:  # routed through all branches, and in blocks
            branches = [layers.Sequential([layers.Dense(width), layers.Dense(4)]) for _ in range(3)]
            trainer = loops.Trainer(layers.Switch(branches), "mse")
            for count in 1, 2, 3:
                trainer.fit([x, np.arange(1000) % count], x, epochs=2, batch_size=500)
            print("MODEL DONE", file=sys.stderr, flush=True)
    """
    log = run_python(program, TF_CPP_MIN_LOG_LEVEL="0", TF_CPP_VMODULE="device_compilation_profiler=1").stderr
    compile_counts = [section.count("compile time") for section in log.split("MODEL DONE")[:-1]]
    assert compile_counts == [1 + 8, 0, 0, 1, 1]  # training, and the sizes that predict pads to
