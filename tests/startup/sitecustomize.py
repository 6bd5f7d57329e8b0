"""Python runs this in each process that the tests start, since conftest.py puts this folder on PYTHONPATH."""

import gc

# Full collections take a tenth of the time that a new worker needs to import torch and Ray.
gc.set_threshold(*gc.get_threshold()[:2], 200)
