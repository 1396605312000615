"""Every row. A new kernel is a new line here."""

from tremula.kernels import convolutions, losses, products, recurrent
from tremula.kernels.rows import Row

ROWS: list[Row] = [
    *products.ROWS,
    *convolutions.ROWS,
    *losses.ROWS,
    *recurrent.ROWS,
]
