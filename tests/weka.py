"""What Weka 3.6.14 gives with its default settings, as an oracle.

For each table: J48's tree, its mean accuracy over ten runs of 10-fold cross-validation, and the
Fayyad-Irani MDL cut points. The tables are from UCI: iris by Fisher, and wine by Forina et al.
"""

import json

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris, load_wine
from support import public_data

EXPECTED = {
    "iris": {
        "tree": [
            "petalwidth <= 0.6: Iris-setosa (50.0)",
            "petalwidth > 0.6",
            "|   petalwidth <= 1.7",
            "|   |   petallength <= 4.9: Iris-versicolor (48.0/1.0)",
            "|   |   petallength > 4.9",
            "|   |   |   petalwidth <= 1.5: Iris-virginica (3.0)",
            "|   |   |   petalwidth > 1.5: Iris-versicolor (3.0/1.0)",
            "|   petalwidth > 1.7: Iris-virginica (46.0/1.0)",
        ],
        "leaves": 5,
        "size": 9,
        "training_correct": 147,
        "cv10_accuracy_mean": 94.7333,
        "mdl_cut_points": {
            "sepallength": [5.55, 6.15],
            "sepalwidth": [2.95, 3.3499999999999996],
            "petallength": [2.45, 4.75],
            "petalwidth": [0.8, 1.75],
        },
    },
    "wine": {
        "tree": [
            "flavanoids <= 1.57",
            "|   color_intensity <= 3.8: 2 (13.0)",
            "|   color_intensity > 3.8: 3 (49.0/1.0)",
            "flavanoids > 1.57",
            "|   proline <= 720: 2 (54.0/1.0)",
            "|   proline > 720",
            "|   |   color_intensity <= 3.4: 2 (4.0)",
            "|   |   color_intensity > 3.4: 1 (58.0)",
        ],
        "leaves": 5,
        "size": 9,
        "training_correct": 176,
        "cv10_accuracy_mean": 93.2022,
        "mdl_cut_points": {
            "alcohol": [12.184999999999999, 12.78],
            "malic_acid": [1.42, 2.2350000000000003],
            "ash": [2.0300000000000002],
            "alcalinity_of_ash": [17.9],
            "magnesium": [88.5],
            "total_phenols": [1.84, 2.335],
            "flavanoids": [0.975, 1.5750000000000002, 2.31],
            "nonflavanoid_phenols": [0.395],
            "proanthocyanins": [1.27],
            "color_intensity": [3.46, 7.55],
            "hue": [0.785, 0.975, 1.295],
            "od280_od315_of_diluted_wines": [2.115, 2.475],
            "proline": [468.0, 755.0, 987.5],
        },
    },
}


def weka(name):
    """A table as Weka read it, with the class last, and Weka's results for it.

    Iris and wine come with scikit-learn. Any other table skips the test if it is absent.
    """
    if name not in EXPECTED:
        frame = pd.read_csv(public_data(f"tables/{name}.csv"), na_values="?")
        return frame, json.loads(public_data("tables/weka.json").read_text())[name]
    bundled = load_iris() if name == "iris" else load_wine()
    frame = pd.DataFrame(bundled.data, columns=list(EXPECTED[name]["mdl_cut_points"]))
    if name == "iris":
        frame.iloc[[34, 37]] = [
            4.9,
            3.1,
            1.5,
            0.1,
        ]  # two errors of UCI's that scikit-learn corrects
        frame["class"] = np.char.add("Iris-", bundled.target_names)[bundled.target]
    else:
        frame = frame.astype({"magnesium": int, "proline": int})
        frame["class"] = bundled.target + 1
    return frame, EXPECTED[name]
