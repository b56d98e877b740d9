"""What the Hugging Face hub takes as the name of a model or a data set."""

import re

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
