import signal

import numpy as np
import pytest

from fusetape import loops


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_ignored_signal_does_not_stop_a_checkpointed_run(signal_number, tmp_path):
    loop = loops.Loop(lambda x: x, jit_compile=False)
    callbacks = [lambda report: signal.raise_signal(signal_number)]
    previous_handler = signal.signal(signal_number, signal.SIG_IGN)
    try:
        loop.run(np.ones(2), epochs=3, callbacks=callbacks, checkpoint_dir=tmp_path, verbose=0)
    except (KeyboardInterrupt, SystemExit) as error:
        pytest.fail(f"An ignored signal raised {error!r}.")
    finally:
        final_handler = signal.signal(signal_number, previous_handler)
    assert loop.history["loss"] == [1, 1, 1]
    assert final_handler == signal.SIG_IGN
