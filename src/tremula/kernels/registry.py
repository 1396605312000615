"""Every row. A new kernel is a new line here."""

from tremula.kernels import convolutions, products
from tremula.kernels.rows import Row

ROWS: list[Row] = [
    *products.ROWS,
    *convolutions.ROWS,
]
