"""The back end: faster kernels for the same model, on the oneDNN library that torch's x86 builds contain.

It works in two ways. Neither changes the user's model, and neither has a step of compiling.

A convolutional network without side effects runs as a program of fused kernels:

    purity.py          whether a call of a module can do anything but compute its result
    networks.py        finds such networks in a model, and picks for each batch how they run
    recording.py       one call's torch functions, as a graph
    fusing.py          finds each convolution, with the steps after it that one kernel can do too
    convolutions.py    those kernels
    winograd/          kernels with fewer multiplications, for a long job
    programs.py        runs the graph
    channels_last.py   the lesser speed-up, for GPUs, other CPUs and networks that cannot be recorded

All other code runs as it is, and `products.py` only gives its linear layers another kernel.

`arithmetic.py` names the kernels of float32, and `int8/` has those of int8.
`backend.py` is what the scorer sees.
"""
