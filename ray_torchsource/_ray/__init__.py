"""All that imports Ray. This file imports nothing, so that a light actor starts fast."""
