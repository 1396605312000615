"""Every row. A new kernel is a new line here."""

from tremula.kernels import (
    attention_forms,
    convolutions,
    embeddings,
    losses,
    products,
    recurrent,
    row_updates,
)
from tremula.kernels.chains import rows as chains
from tremula.kernels.rows import Row

ROWS: list[Row] = [
    *products.ROWS,
    *convolutions.ROWS,
    *chains.ROWS,
    *losses.ROWS,
    *recurrent.ROWS,
    *attention_forms.ROWS,
    *embeddings.ROWS,
    *row_updates.ROWS,
]
