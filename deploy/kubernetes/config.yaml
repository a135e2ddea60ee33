# The config that daemonset.yaml and sidecar.yaml mount. Edit it while jobs run. Both also need:
#   kubectl create secret generic debug-agent-s3 --from-literal=AWS_ENDPOINT_URL=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#
# Tested: never applied to a cluster. A test parses it, and loads the config with the real loader.
apiVersion: v1
kind: ConfigMap
metadata:
  name: debug-agent
data:
  probes.toml: |
    [store]
    url = "s3://my-bucket/debug-agent"
    spool = "/var/spool/debug-agent"

    [cluster]
    wait = "2m"  # kubelets pick up an edit at different times

    [metrics]
    listen = "0.0.0.0:9464"

    [rule.blowup]
    when = "nonfinite"
    then = ["log", "dump"]
