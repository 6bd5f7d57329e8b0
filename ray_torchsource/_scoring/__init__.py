"""Running a model on a device: calling it, and naming its outputs."""
