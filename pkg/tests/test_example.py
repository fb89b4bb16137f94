import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "learn_learning_rate.py"


@pytest.mark.skipif(not EXAMPLE.exists(), reason="the sdist does not hold the examples")
def test_the_learned_rate_trains_far_better_than_the_first_guess(device):
    history = runpy.run_path(str(EXAMPLE))["learn"](device)
    (first_lr, first_loss), (last_lr, last_loss) = history[0], history[-1]
    assert last_lr > 20 * first_lr
    assert last_loss < first_loss / 20
