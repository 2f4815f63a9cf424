# For `serve run serve/config.yaml` from the repository's root, or a RayService's `serveConfigV2`.
# XMR_HOME, MLFLOW_TRACKING_URI and the keys come from the environment of the cluster's nodes.
http_options:
  host: 127.0.0.1 # any other needs XMR_API_KEY
  port: 8000
applications:
  - name: search
    route_prefix: /
    import_path: serve.app:application
    args:
      model: demo # name, name@alias or name/3
      # Optional. Prefer these to `deployments`, whose `ray_actor_options` replace all of xmr's.
      # cpus: 2 # per replica
      # gpus: 0.5 # per replica
      # max_replicas: 8 # the count follows the load; `replicas: 2` fixes it
