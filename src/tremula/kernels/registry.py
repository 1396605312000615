"""Every row. A new kernel is a new line here."""

from tremula.kernels import (
    attention_forms,
    convolutions,
    embeddings,
    frozen_networks,
    losses,
    message_forms,
    packed_convolutions,
    packed_products,
    product_forms,
    products,
    quantized,
    recurrent,
    row_updates,
    small_maps,
    totals,
    widening,
)
from tremula.kernels.chains import rows as chains
from tremula.kernels.elementwise import fusion
from tremula.kernels.rows import Row

ROWS: list[Row] = [
    *widening.ROWS,
    *totals.ROWS,
    *products.ROWS,
    *packed_products.ROWS,
    *product_forms.ROWS,
    *quantized.ROWS,
    *convolutions.ROWS,
    *packed_convolutions.ROWS,
    *frozen_networks.ROWS,
    *small_maps.ROWS,
    *chains.ROWS,
    *losses.ROWS,
    *recurrent.ROWS,
    *attention_forms.ROWS,
    *embeddings.ROWS,
    *message_forms.ROWS,
    *row_updates.ROWS,
    *fusion.ROWS,
]
