"""Which profile fits and which is fastest: estimated before a job, or measured in a few steps."""
