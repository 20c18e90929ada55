from .training_rows import Design as Design
from .training_rows import TooFewMembers as TooFewMembers
from .training_rows import influential_pairs as influential_pairs
