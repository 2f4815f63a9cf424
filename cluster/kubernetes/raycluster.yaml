# A lasting cluster for `ray job submit`. Its GPU workers come and go with the work.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: xmr
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # the head runs the commands and leaves the work to the others
    template:
      spec:
        containers:
          - name: head
            image: &image YOUR_REGISTRY/xmr:0.1.0
            envFrom: &environment
              - configMapRef: {name: xmr}
              - secretRef: {name: xmr-keys}
            securityContext: &unprivileged
              runAsNonRoot: true
              allowPrivilegeEscalation: false
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              envFrom: *environment
              securityContext: *unprivileged
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
