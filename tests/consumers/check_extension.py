"""Run by ci/consumers.sh, with the module from examples/cpp/extension on the path."""

import numpy as np
import rotary

x = np.tile([1.0, 0.0], (1, 50, 1, 1))
angles = np.arange(50)
expected = np.stack([np.cos(angles), np.sin(angles)], -1)
np.testing.assert_allclose(rotary.rotate(x)[0, :, 0], expected, atol=1e-6)

try:
    rotary.rotate(x, base=-1)
except ValueError as error:
    assert "rope: base must" in str(error), error
else:
    raise AssertionError("a negative base was taken")
print("The extension rotates, and passes errors on.")
