def test_variables_on_another_device_train_as_on_one(run_python):
    program = """
        import numpy as np
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from fusetape import layers, loops

        ids = np.arange(8)[:, None]

        def train_model(table_device):
            tf.random.set_seed(0)
            with tf.device(table_device):
                embedding = layers.Embedding(8, 2)
                embedding(ids)
            trainer = loops.Trainer(layers.Sequential([embedding, layers.Flatten(), layers.Dense(1)]), "mse")
            trainer.fit(ids, np.ones(8), epochs=2, verbose=0)
            assert trainer.jit_compiled
            return trainer.predict(ids), trainer.loop.fallback_ops

        expected, _ = train_model("/CPU:0")
        actual, fallback_ops = train_model("/CPU:1")
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        assert "ResourceGather" in fallback_ops, fallback_ops
        with tf.device("/CPU:1"):
            actual, fallback_ops = train_model("/CPU:1")
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        print(fallback_ops)
    """
    assert run_python(program).stdout.strip() == "[]"
