"""`precision="int8"`: the back end's convolutions and linear layers, on integers of 8 bits.

    calibrating.py     watches the model on a few rows, and decides each layer's settings
    arithmetic.py      gives each layer the kernel that those settings ask for
    convolutions.py    with one fixed grid for each tensor, so that rows go from kernel to kernel as bytes
    linear.py          with a grid for each token, which it takes from that token alone

So no row's result depends on the others in its batch. A *calibration* is plain JSON: the settings of each
layer by its weight's name. A layer that it leaves out stays in float32.
"""

# A CPU without VNNI adds pairs of products in 16 bits. With larger weights that overflows: 2 * 255 * 64 fits.
# Every CPU gets this limit, so that a job may go on, or have ranks, on any other.
LARGEST_WEIGHT = 63
TINY = 1e-30  # The least that anything is divided by.
