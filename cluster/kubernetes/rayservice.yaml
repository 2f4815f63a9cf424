# Serves a model's champion inside the cluster, at xmr-search-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: xmr-search
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0 # xmr refuses this unless the Secret has XMR_API_KEY
      port: 8000
    applications:
      - name: search
        route_prefix: /
        import_path: xmr.serving.deployment:application
        args:
          model: shop
          # Two replicas fit in a worker pod. Pending replicas make the autoscaler add pods.
          cpus: 3
          gpus: 0.5
          max_replicas: 8
  rayClusterConfig:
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
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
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
