# A cluster with mutual TLS, for the Dask operator. See docs/clusters.md.
# It needs the secret dask-reduce-tls, and the volume claim dask-reduce-data (ReadWriteMany).
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dask-reduce
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: scheduler
          # To pull from your registry, change the image and the policy, here and for the worker.
          image: dask-reduce:local
          imagePullPolicy: Never
          args: [dask, scheduler, --protocol, tls, --port, "8786",
                 --no-dashboard, --dashboard-address, "127.0.0.1:0", --tls-ca-file, /tls/ca.pem,
                 --tls-cert, /tls/scheduler.pem, --tls-key, /tls/scheduler.key]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 4Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: dask-reduce-tls, defaultMode: 288} # 0440
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: dask-reduce
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: dask-reduce:local
          imagePullPolicy: Never
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --protocol, tls,
                 --nthreads, "2", --memory-limit, 3GiB,
                 --no-dashboard, --dashboard-address, "127.0.0.1:0", --tls-ca-file, /tls/ca.pem,
                 --tls-cert, /tls/worker.pem, --tls-key, /tls/worker.key]
          env:
            # Without this, the operator gives a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://dask-reduce-scheduler:8786"}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: tls
          secret: {secretName: dask-reduce-tls, defaultMode: 288}
        - name: data
          persistentVolumeClaim: {claimName: dask-reduce-data}
