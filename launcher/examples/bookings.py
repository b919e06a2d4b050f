"""Prints made-up requests for a table, each with four fields to extract: `python -m ftlaunch.examples.bookings`."""

import csv
import random
import sys

ROWS = 400
NAMES = "Ada Ben Cho Dara Eli Femi Gus Hana Ivo Jun Kai Lena Mo Nia Omar Pia Raj Sol Tess Uma".split()  # noqa: SIM905
ENDINGS = ("son", "berg", "ley", "ton", "wood", "man", "field", "more")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight")
SEATS = {True: ("on the terrace", "in the garden", "outside"), False: ("by the bar", "in the back room", "inside")}
REQUESTS = (
    "Hello, this is {name}. A table for {guests} on {day}, {seat} please.",
    "Could {guests} of us sit {seat} on {day}? The name is {name}.",
    "{name} here: we come on {day}, we are {guests}, and would like to be {seat}.",
)


def booking(dice: random.Random) -> list[object]:
    name = f"{dice.choice(NAMES)} {dice.choice(NAMES)}{dice.choice(ENDINGS)}"
    guests = dice.randint(2, 8)
    day = dice.choice(DAYS)
    is_outside = dice.random() < 0.5
    spelled = dice.choice([guests, NUMBERS[guests - 2]])
    text = dice.choice(REQUESTS).format(name=name, guests=spelled, day=day, seat=dice.choice(SEATS[is_outside]))
    return [text, name, guests, day, str(is_outside).lower()]


if __name__ == "__main__":
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["text", "name", "guests", "day", "outside"])
    seeded = random.Random(0)
    table.writerows(booking(seeded) for _ in range(ROWS))
