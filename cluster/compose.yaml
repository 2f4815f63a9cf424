# A Ray cluster, MLflow on PostgreSQL and an S3 store on one machine. See docs/clusters.md.
# Secrets come from cluster/.env, and ports are published on loopback only.
name: xmr

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: xmr
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in cluster/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-image: &image
  build:
    context: ..
    dockerfile: cluster/Dockerfile
  init: true

x-ray-node: &ray-node
  <<: *image
  restart: unless-stopped
  shm_size: 4gb
  environment:
    <<: *s3-client
    XMR_HOME: s3://xmr/home
    MLFLOW_TRACKING_URI: http://mlflow:5000
    RAY_ADDRESS: head:6379
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in cluster/.env}
    XMR_API_KEY: ${XMR_API_KEY:?set it in cluster/.env}
    XMR_WRITE_KEY: ${XMR_WRITE_KEY:?set it in cluster/.env}
  volumes:
    - encoders:/home/xmr/.cache

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in cluster/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 3s
      retries: 20

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway checks keys, so the other parts listen inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - s3:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 20

  bucket:
    <<: *image
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "xmr" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="xmr")
    environment: *s3-client
    depends_on:
      s3: {condition: service_healthy}

  mlflow:
    <<: *image
    restart: unless-stopped
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://xmr/mlflow
    environment:
      <<: *s3-client
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in cluster/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports:
      - 127.0.0.1:5000:5000
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:5000/health"]
      interval: 3s
      retries: 60

  head:
    <<: *ray-node
    command: ray start --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0 --block
    ports:
      - 127.0.0.1:8265:8265 # jobs and the dashboard
      - 127.0.0.1:8000:8000 # xmr serve
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 3s
      retries: 60

  worker:
    <<: *ray-node
    command: ray start --address=head:6379 --block
    depends_on:
      head: {condition: service_healthy}

volumes:
  encoders:
  postgres:
  s3:
