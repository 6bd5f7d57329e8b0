"""A 3 x 3 convolution with a quarter of the multiplications, by Winograd's algorithm F(4 x 4, 3 x 3).

The result is cut into *tiles* of 4 x 4 pixels, each of which depends on 6 x 6 pixels of the input. Those, and
the filters, are turned into the values of polynomials at 6 x 6 points. There a convolution is a plain product
at each point: 36 for a tile, in the place of 16 x 9. oneDNN makes the products, and the tile is then
interpolated from them. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.

    switching.py    when a job is long enough to repay the set-up
    kernel.py       which convolutions gain, their filters, and the three steps of a call
    transforms.py   the loops from pixels to points and back
"""

TILE = 4
POINTS = 6  # Along one axis: 0, NEAR, -NEAR, FAR, -FAR and infinity.
# The usual 1 and 2 round several times worse. These are exact in binary too, and so are their products.
NEAR = 0.625
FAR = 1.5
