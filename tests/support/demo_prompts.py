import itertools

from quickdit.demo import prompts

REQUESTS = list(itertools.product(*prompts.CHOICES))  # all that the demo can draw
