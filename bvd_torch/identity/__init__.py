"""What the user's Python objects hold and do: for engines, which must not change it, and for sweeps, which store it.

``walker`` says what any value is made of, and ``functions`` what the user's code reads. ``mutation`` uses them within
one process, and ``fingerprint`` across processes. ``probe`` observes what no reading of code can see.
"""

from .fingerprint import value_digest
from .functions import is_library_file, is_user_code
from .mutation import MutationWatch, first_difference, own_copy, owner_of, preserved, restorer
from .walker import Parts, generators_in, item_name, parts, walk
