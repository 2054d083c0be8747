// The benchmark's controller-runtime peer of `mirror`, or with the argument "webpage", of that example.
package main

import (
	"fmt"
	"os"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
)

const (
	concurrency  = 16
	fieldManager = client.FieldOwner("peer")
	ownerLabel   = "example.com/owner-uid"
)

// A dependent's creation is the echo of our own write, and at the start every primary is reconciled anyway.
var notOnCreate = predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return false }}

func main() {
	ctrl.SetLogger(zap.New())
	if err := run(os.Args[1:]); err != nil {
		ctrl.Log.Error(err, "the peer has failed")
		os.Exit(1)
	}
}

func run(arguments []string) error {
	manager, err := newManager()
	if err != nil {
		return err
	}
	switch {
	case len(arguments) == 0:
		err = reconcileMirrors(manager)
	case arguments[0] == "webpage":
		err = reconcileWebPages(manager)
	default:
		err = fmt.Errorf("%q is no workload; give none, or webpage", arguments[0])
	}
	if err != nil {
		return err
	}
	return manager.Start(ctrl.SetupSignalHandler())
}

func newManager() (ctrl.Manager, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(groupVersion, &Mirror{}, &MirrorList{}, &WebPage{}, &WebPageList{})
	metav1.AddToGroupVersion(scheme, groupVersion)
	builtIn := runtime.NewSchemeBuilder(corev1.AddToScheme, appsv1.AddToScheme)
	if err := builtIn.AddToScheme(scheme); err != nil {
		return nil, err
	}
	owned, err := labels.Parse(ownerLabel)
	if err != nil {
		return nil, err
	}
	connection, err := ctrl.GetConfig()
	if err != nil {
		return nil, err
	}
	connection.QPS = -1
	return ctrl.NewManager(connection, ctrl.Options{
		Scheme:     scheme,
		Metrics:    metricsserver.Options{BindAddress: "0"},
		Controller: config.Controller{MaxConcurrentReconciles: concurrency},
		Cache: cache.Options{
			DefaultTransform: cache.TransformStripManagedFields(),
			ByObject: map[client.Object]cache.ByObject{
				&corev1.ConfigMap{}:  {Label: owned},
				&corev1.Service{}:    {Label: owned},
				&appsv1.Deployment{}: {Label: owned},
			},
		},
	})
}
