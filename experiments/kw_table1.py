"""Kohavi and Wolpert (1996), Table 1: the nine data sets as they are read here."""

import pandas as pd
from common import BIAS, UCI, Experiment, panels

experiment = Experiment(__doc__)
table = pd.DataFrame(
    {
        "data": name,
        "features": len(data.columns or ()),
        "nominal": list((data.columns or {}).values()).count("nominal"),
        "classes": data.outputs,
        "rows": len(data.y) + len(data.y_eval),
        "size": UCI[name][3],
    }
    for name, data in experiment.uci().items()
)

figure, (ax,) = panels(1, width=7)
ax.barh(table.data, 2 * table["size"], color=BIAS, label="pool: twice a member's rows")
points = ax.barh(table.data, table.rows - 2 * table["size"], left=2 * table["size"], color="#CCCCCC", label="points")
ax.bar_label(points, [f"{count} features" for count in table.features], padding=3)
ax.set(xlabel="rows", xlim=(0, 1.2 * table.rows.max()))
ax.invert_yaxis()
ax.legend(frameon=False)
experiment.save(table, figure)
