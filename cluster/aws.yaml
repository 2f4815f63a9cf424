# An autoscaling Ray cluster on EC2: `ray up cluster/aws.yaml`. Replace each word in CAPITALS that starts
# with YOUR. See docs/clusters.md.
cluster_name: xmr
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true # run `ray up` inside the VPC or over a VPN
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_REGISTRY/xmr:0.1.0
  container_name: xmr
  run_options:
    - --ulimit nofile=65536:65536
    - --env XMR_HOME=s3://YOUR_BUCKET/xmr
    - --env MLFLOW_TRACKING_URI=http://YOUR_MLFLOW_HOST:5000
    - --env AWS_DEFAULT_REGION=us-east-1
    - --env XMR_DEVICE=cuda # request GPUs even while no worker is up
  worker_run_options:
    - --gpus all

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the commands and leaves the work to the others
    node_config: &node
      InstanceType: m7i.xlarge
      ImageId: YOUR_AMI # Ubuntu with Docker and NVIDIA's driver, such as a Deep Learning Base AMI
      SubnetIds: [YOUR_PRIVATE_SUBNET]
      # Without a group of your own, Ray makes one that opens SSH to the world.
      SecurityGroupIds: [YOUR_SECURITY_GROUP]
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}

initialization_commands:
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin YOUR_REGISTRY

# The image has everything. Left out, these would default to commands that install other versions.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
