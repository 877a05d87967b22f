"""Python runs this at start-up, in each of the hundreds of interpreters that the tests start."""

import gc

# At the default of 700, a third of the time to import torch and TRL goes to collecting garbage.
gc.set_threshold(50_000)
