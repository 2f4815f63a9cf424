"""The named pairs of encoders. This module imports nothing, so the command line can list them."""

SIGLIP2 = "google/siglip2-base-patch16-224"

PRESETS = {
    "siglip2": {"image": SIGLIP2, "text": SIGLIP2},
    "light": {"image": "facebook/dinov2-small", "text": "sentence-transformers/all-MiniLM-L6-v2"},
    "paper": {"image": "vgg19", "text": "words"},
}
DEFAULT_PRESET = "siglip2"
