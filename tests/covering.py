"""A covering array: few rows in which all values of any two columns meet."""

import itertools


def valid_rows(columns, is_valid):
    rows = (dict(zip(columns, each, strict=True)) for each in itertools.product(*columns.values()))
    return [row for row in rows if is_valid(row)]


def covering_rows(columns, is_valid, larger_groups, cost):
    """Cover every valid pair, and each group of columns in `larger_groups`. Greedy, so the same
    arguments give the same rows; a row that costs more must cover more."""
    groups = [*itertools.combinations(columns, 2), *larger_groups]
    rows = valid_rows(columns, is_valid)
    covers = [{tuple((name, row[name]) for name in group) for group in groups} for row in rows]
    missing, chosen = set().union(*covers), []

    def worth(index):  # a larger group's combinations are the ones that force further rows
        return sum(len(each) ** 4 for each in covers[index] & missing) / cost(rows[index])

    while missing:
        best = max(range(len(rows)), key=worth)
        chosen.append(rows[best])
        missing -= covers[best]
    return chosen
