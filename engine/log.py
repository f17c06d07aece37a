import logging

# Not `__name__`: ComfyUI names this package after the folder it was cloned into.
logger = logging.getLogger("quickdit")
