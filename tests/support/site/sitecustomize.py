"""For the processes that tests start. Importing torch makes millions of objects, and no garbage."""

import gc

gc.set_threshold(200_000)
