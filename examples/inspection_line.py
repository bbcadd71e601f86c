"""Learn from good parts and list the odd ones in a new batch: python inspection_line.py GOOD NEW"""

import sys

import sigmaview

good, new = sys.argv[1:]
model = sigmaview.fit(good)  # add out="model" to keep it, and open it later with sigmaview.load("model")
print(*model.summary(), sep="\n")

scores = model.score(new, false_alarms=0.05)
for row in (-scores["score"]).argsort():
    if scores["status"][row] != "ok":
        print(f"{scores['id'][row]!r} was not checked: {scores['status'][row]}")
    elif scores["foreign"][row]:
        print(f"{scores['id'][row]!r} is foreign, p = {scores['p_value'][row]:.3f}")
