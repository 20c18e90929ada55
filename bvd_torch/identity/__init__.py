"""What the user's Python objects hold and do: for engines, which must not change it, and for sweeps, which store it.

``walker`` says what any value is made of. ``mutation`` and ``restoring`` use it within one process, and
``description`` across processes. A ``Fingerprint`` joins a description with what the ``probe`` saw.
"""

from .fingerprint import value_digest
from .functions import is_library_file, is_user_code
from .mutation import MutationWatch, first_difference, own_copy, owner_of, preserved, restorer
from .walker import Parts, generators_in, item_name, parts, walk
