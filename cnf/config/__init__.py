"""The config: its frozen sections, how it is read, and its JSON Schema.

A key may be added and a default improved, but no key may be taken away.
"""

# Each module that defines a kind of field or of objective, so that the sections find them all.
from cnf.config import fields, objectives  # noqa: F401
