# An agent in each training pod, on the pod's own loopback interface. It needs config.yaml.
# As an init container that keeps running, it starts before the job and is stopped after it.
#
# Tested: never applied to a cluster. A test parses it, and checks its command line, variables and
# mounts against the agent's. TCP on loopback is tested.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: debug-agent
          image: ml-debug-agent:0.2.0
          restartPolicy: Always
          args: [start, --config, /etc/debug-agent/probes.toml]
          env:
            - {name: DEBUG_AGENT_ADDRESS, value: "127.0.0.1:7470"}
          envFrom:
            - secretRef: {name: debug-agent-s3}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            exec: {command: [debug-agent, status]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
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
            - {name: spool, mountPath: /var/spool/debug-agent}
            - {name: staging, mountPath: /tmp}
      containers:
        - name: train
          image: my-training-image
          command: [torchrun, --nproc-per-node=8, train.py]  # it calls adapters.attach()
          env:
            - {name: DEBUG_AGENT_ADDRESS, value: "127.0.0.1:7470"}
            - {name: DEBUG_AGENT_RUN, value: my-run}
      volumes:
        - {name: config, configMap: {name: debug-agent}}
        # It goes with the pod: what an outage has left in it when the job ends is lost.
        - {name: spool, emptyDir: {}}
        - {name: staging, emptyDir: {}}
