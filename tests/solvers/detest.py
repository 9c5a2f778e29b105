"""The 25 non-stiff DETEST problems on [0, 20], as a NumPy function and an initial state."""

import numpy as np


def _linear(matrix):
    return (lambda t, y: matrix @ y), np.eye(len(matrix))[0]


def _decay_chain(rates):
    return _linear(np.diag([*-rates, 0.0]) + np.diag(rates, -1))


def _heat(size):
    return _linear(np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size))


def _kepler(eccentricity):
    def f(t, y):
        return [*y[2:], *(-y[:2] / np.hypot(*y[:2]) ** 3)]

    return f, [1 - eccentricity, 0, 0, np.sqrt((1 + eccentricity) / (1 - eccentricity))]


def _outer_planets():
    gravity, sun = 2.95912208286, 1.00000597682
    masses = np.array(
        [
            0.000954786104043,
            0.000285583733151,
            0.0000437273164546,
            0.0000517759138449,
            2.77777777778e-6,
        ]
    )
    positions = [
        [3.42947415189, 3.35386959711, 1.35494901715],
        [6.64145542550, 5.97156957878, 2.18231499728],
        [11.2630437207, 14.6952576794, 6.27960525067],
        [-30.1552268759, 1.65699966404, 1.43785752721],
        [-21.1238353380, 28.4465098142, 15.3882659679],
    ]
    velocities = [
        [-0.557160570446, 0.505696783289, 0.230578543901],
        [-0.415570776342, 0.365682722812, 0.169143213293],
        [-0.325325669158, 0.189706021964, 0.0877265322780],
        [-0.0240476254170, -0.287659532608, -0.117219543175],
        [-0.176860753121, -0.216393453025, -0.0148647893090],
    ]

    def f(t, y):
        x = y[:15].reshape(5, 3)
        pull = x / np.linalg.norm(x, axis=1, keepdims=True) ** 3
        gaps = x[None] - x[:, None]
        distances = np.linalg.norm(gaps, axis=2) + np.eye(5)
        mutual = (masses[:, None] * gaps / distances[..., None] ** 3).sum(axis=1)
        return [*y[15:], *(gravity * (mutual - sun * pull - masses @ pull)).ravel()]

    return f, np.ravel([positions, velocities])


def _b4(t, y):
    radius = np.hypot(y[0], y[1])
    return [-y[1] - y[0] * y[2] / radius, y[0] - y[1] * y[2] / radius, y[0] / radius]


PROBLEMS = {
    "A1": (lambda t, y: -y, [1]),
    "A2": (lambda t, y: -(y**3) / 2, [1]),
    "A3": (lambda t, y: y * np.cos(t), [1]),
    "A4": (lambda t, y: y / 4 * (1 - y / 20), [1]),
    "A5": (lambda t, y: (y - t) / (y + t), [4]),
    "B1": (lambda t, y: [2 * (y[0] - y[0] * y[1]), y[0] * y[1] - y[1]], [1, 3]),
    "B2": (lambda t, y: [y[1] - y[0], y[0] - 2 * y[1] + y[2], y[1] - y[2]], [2, 0, 1]),
    "B3": (lambda t, y: [-y[0], y[0] - y[1] ** 2, y[1] ** 2], [1, 0, 0]),
    "B4": (_b4, [3, 0, 0]),
    "B5": (lambda t, y: [y[1] * y[2], -y[0] * y[2], -0.51 * y[0] * y[1]], [0, 1, 1]),
    "C1": _decay_chain(np.ones(9)),
    "C2": _decay_chain(np.arange(1.0, 10.0)),
    "C3": _heat(10),
    "C4": _heat(51),
    "C5": _outer_planets(),
    **{f"D{index + 1}": _kepler(e) for index, e in enumerate([0.1, 0.3, 0.5, 0.7, 0.9])},
    "E1": (
        lambda t, y: [y[1], -y[1] / (t + 1) - (1 - 0.25 / (t + 1) ** 2) * y[0]],
        [0.6713967071418030, 0.09540051444747446],
    ),
    "E2": (lambda t, y: [y[1], (1 - y[0] ** 2) * y[1] - y[0]], [2, 0]),
    "E3": (lambda t, y: [y[1], y[0] ** 3 / 6 - y[0] + 2 * np.sin(2.78535 * t)], [0, 0]),
    "E4": (lambda t, y: [y[1], 0.032 - 0.4 * y[1] ** 2], [30, 0]),
    "E5": (lambda t, y: [y[1], np.sqrt(1 + y[1] ** 2) / (25 - t)], [0, 0]),
}
