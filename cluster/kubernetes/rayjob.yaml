# Prepares and trains on a cluster of its own, which is deleted afterwards.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: xmr-run
spec:
  entrypoint: xmr run s3://YOUR_BUCKET/catalogue.csv --name shop --workers 2
  backoffLimit: 2 # run again, the command continues where it stopped
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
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
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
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
