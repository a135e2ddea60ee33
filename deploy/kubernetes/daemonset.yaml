# One agent on each node, for all its jobs, over TLS with a token. It needs config.yaml, and:
#   kubectl create secret generic debug-agent-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl create secret tls debug-agent-tls --cert=tls.crt --key=tls.key
#   kubectl create configmap debug-agent-ca --from-file=ca.crt
# The certificate must be for the name "debug-agent". The Job below shows what a training pod needs.
#
# Tested: never applied to a cluster. A test parses it, and checks its command line, variables and
# mounts against the agent's. TLS and the token are tested on loopback.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: debug-agent
spec:
  selector:
    matchLabels: {app: debug-agent}
  template:
    metadata:
      labels: {app: debug-agent}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      tolerations:
        # Nodes with accelerators are tainted, to keep other pods off them.
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # The kubelet makes a hostPath directory for root alone.
        - name: own-the-spool
          image: ml-debug-agent:0.2.0
          command: [chown, "1000", /var/spool/debug-agent]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/debug-agent}
      containers:
        - name: debug-agent
          image: ml-debug-agent:0.2.0
          args: [start, --config, /etc/debug-agent/probes.toml]
          env:
            # A new pod on this node must find the old one's ledgers and spool.
            - name: DEBUG_AGENT_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: DEBUG_AGENT_ADDRESS, value: "0.0.0.0:7470"}
            - {name: DEBUG_AGENT_TOKEN_FILE, value: /run/token/token}
            - {name: DEBUG_AGENT_TLS_CERT, value: /run/tls/tls.crt}
            - {name: DEBUG_AGENT_TLS_KEY, value: /run/tls/tls.key}
            # For `kubectl exec ... debug-agent status`.
            - {name: DEBUG_AGENT_TLS_CA, value: /run/ca/ca.crt}
            - {name: DEBUG_AGENT_TLS_NAME, value: debug-agent}
          envFrom:
            - secretRef: {name: debug-agent-s3}
          ports:
            - {name: agent, containerPort: 7470, hostPort: 7470}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {port: metrics, path: /metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/debug-agent}
            - {name: token, mountPath: /run/token}
            - {name: tls, mountPath: /run/tls}
            - {name: ca, mountPath: /run/ca}
            - {name: spool, mountPath: /var/spool/debug-agent}
            - {name: staging, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: debug-agent}}
        - {name: token, secret: {secretName: debug-agent-token}}
        - {name: tls, secret: {secretName: debug-agent-tls}}
        - {name: ca, configMap: {name: debug-agent-ca}}
        - {name: spool, hostPath: {path: /var/spool/debug-agent, type: DirectoryOrCreate}}
        - {name: staging, emptyDir: {}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-beside-the-daemonset
spec:
  suspend: true  # an example: put in your image, then remove this line
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command: [torchrun, --nproc-per-node=8, train.py]  # it calls adapters.attach()
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: DEBUG_AGENT_ADDRESS, value: "$(NODE_IP):7470"}
            - {name: DEBUG_AGENT_RUN, value: my-run}
            - {name: DEBUG_AGENT_TOKEN_FILE, value: /run/token/token}
            - {name: DEBUG_AGENT_TLS_CA, value: /run/ca/ca.crt}
            - {name: DEBUG_AGENT_TLS_NAME, value: debug-agent}
          volumeMounts:
            - {name: token, mountPath: /run/token}
            - {name: ca, mountPath: /run/ca}
      volumes:
        - {name: token, secret: {secretName: debug-agent-token}}
        - {name: ca, configMap: {name: debug-agent-ca}}
