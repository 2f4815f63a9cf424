# What every Ray pod gets as its environment, beside the Secret named xmr-keys. See docs/clusters.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: xmr
data:
  XMR_HOME: s3://YOUR_BUCKET/xmr
  MLFLOW_TRACKING_URI: http://YOUR_MLFLOW_HOST:5000
  XMR_DEVICE: cuda # request GPUs even while no worker is up
  AWS_DEFAULT_REGION: us-east-1
