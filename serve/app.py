"""What `serve/config.yaml` imports. Without a checkout, name `xmr.serving.deployment:application`."""

from xmr.serving.deployment import application

__all__ = ["application"]
