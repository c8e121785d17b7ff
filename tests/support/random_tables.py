"""Seeded tables whose text has what delimited files must quote or escape."""

_FRAGMENTS = [
    "tea",
    "é茶",
    "007",
    "NULL",
    "a b",
    ",",
    ";",
    "\t",
    "|",
    '"',
    '""',
    "\\",
    "'",
    "\n",
    "\r\n",
    "#",
]


def create_random_table(generator, row_count, first_id=0):
    """The columns `id`, `a`, `text` and `b`. The numbers are exact in float32."""

    def create_text():
        return "".join(generator.choices(_FRAGMENTS, k=generator.randint(1, 5)))

    def create_numbers():
        return [generator.randint(-40_000, 40_000) / 4 for _ in range(row_count)]

    ids = list(range(first_id, first_id + row_count))
    return {"id": ids, "a": create_numbers(), "text": [create_text() for _ in ids], "b": create_numbers()}
