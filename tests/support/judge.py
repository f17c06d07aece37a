"""Says what a picture shows, from its pixels alone. It shares no code or numbers with the demo's generator."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw

HUES = {"red": 0, "orange": 30, "yellow": 56, "green": 125, "blue": 230, "purple": 285}
LEAST_OVERLAP = 0.8


def _templates(width, height):
    w, h = 8 * width, 8 * height
    masks = {name: Image.new("L", (w, h)) for name in ("circle", "square", "triangle", "cross")}
    ImageDraw.Draw(masks["circle"]).ellipse((0, 0, w, h), 255)
    ImageDraw.Draw(masks["square"]).rectangle((0, 0, w, h), 255)
    ImageDraw.Draw(masks["triangle"]).polygon([(w / 2, 0), (w, h), (0, h)], 255)
    ImageDraw.Draw(masks["cross"]).rectangle((w / 3, 0, 2 * w / 3, h), 255)
    ImageDraw.Draw(masks["cross"]).rectangle((0, h / 3, w, 2 * h / 3), 255)
    return {name: np.array(mask.reduce(8)) > 127 for name, mask in masks.items()}


def ink_of(pixels):
    """Where RGBA [H, W, 4] is coloured."""
    pixels = np.asarray(pixels)
    return (np.ptp(pixels[..., :3], axis=2) > 0.3) & (pixels[..., 3] > 0.5)


def describe(pixels):
    """(colour, shape, background) of RGBA [H, W, 4] from 0 to 1, with None for what is unclear."""
    pixels, ink = np.asarray(pixels), ink_of(pixels)
    if ink.sum() < 50:
        return None, None, None

    def mostly(values, choices, distance):
        return next((name for name, c in choices.items() if np.mean(distance(values, c)) > 0.9), None)

    hues = np.array([360 * colorsys.rgb_to_hsv(*rgb)[0] for rgb in pixels[ink][:, :3]])
    colour = mostly(hues, HUES, lambda hue, wanted: abs((hue - wanted + 180) % 360 - 180) < 13)

    rows, columns = ink.any(1).nonzero()[0], ink.any(0).nonzero()[0]
    box = ink[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    overlap = {name: (box & t).sum() / (box | t).sum() for name, t in _templates(*box.shape[::-1]).items()}
    shape = max(overlap, key=overlap.get)
    if overlap[shape] < LEAST_OVERLAP or not 0.8 < box.shape[0] / box.shape[1] < 1.25:
        shape = None

    paper = pixels[~ink]
    if np.mean(paper[:, 3] < 0.15) > 0.9:
        return colour, shape, "transparent"
    greys = {"black": (0, 0, 0, 1), "grey": (0.5, 0.5, 0.5, 1), "white": (1, 1, 1, 1)}
    return colour, shape, mostly(paper, greys, lambda pixel, wanted: abs(pixel - wanted).max(1) < 0.15)
