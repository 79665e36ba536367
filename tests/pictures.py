"""Assertions on the pixels of a rendered figure."""

import io

from matplotlib.image import imread


def read_pixels(figure):
    return imread(io.BytesIO(figure.render()))[..., :3]


def assert_unclipped(figure):
    image = read_pixels(figure)
    assert image.min() < 0.5
    assert all((edge == 1).all() for edge in (image[:3], image[-3:], image[:, :3], image[:, -3:]))
