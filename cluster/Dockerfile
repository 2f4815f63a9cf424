# One image for Ray nodes and MLflow. From the repository's root:
#   docker build -f cluster/Dockerfile -t xmr .
# PyTorch's wheels bring their own CUDA libraries, so the same image runs on CPUs and on NVIDIA GPUs.
FROM python:3.14-slim-bookworm

# KubeRay's probes call wget, and Ray's cluster launcher needs the others.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
 && rm -rf /var/lib/apt/lists/*

# Keep this equal to rayVersion in the Kubernetes manifests.
ARG RAY_VERSION=2.61
WORKDIR /app
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt . "ray==${RAY_VERSION}.*" "psycopg2-binary==2.9.*"

# Without the bootstrap file, Ray's head asks cloud metadata addresses who it is.
RUN useradd --create-home --uid 1000 xmr \
 && echo '{}' > /home/xmr/ray_bootstrap_config.yaml \
 && mkdir /home/xmr/.cache \
 && chown -R xmr:xmr /home/xmr
USER 1000
# Ray's cluster launcher reads this from the image, to mount the token and its config there.
ENV HOME=/home/xmr

# `ray start` and `mlflow server` do not pass through xmr, which would set these itself.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONPATH=/app

CMD ["xmr", "--help"]
