# For Ray's cluster launcher on AWS; see docs/release-tests.md. It has never been launched.
# For the one-node baseline, set min_workers and both max_workers to 1.
cluster_name: ray-torchsource-release
max_workers: 6

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    # The head only drives and consumes, so that the speed-up is the workers' alone.
    resources: {CPU: 0}
    node_config:
      InstanceType: m5.8xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  worker:
    min_workers: 6
    max_workers: 6
    resources: {CPU: 32, GPU: 1}
    node_config:
      InstanceType: g4dn.8xlarge
      BlockDeviceMappings: *disk
      # The images job needs a role that can read and write your bucket:
      # IamInstanceProfile: {Arn: "arn:aws:iam::ACCOUNT:instance-profile/NAME"}

# The package itself arrives with `ray job submit --working-dir .`
setup_commands:
  - pip install "torch>=2.9" numba pillow
