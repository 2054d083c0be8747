package main

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
)

const (
	finalizer       = "example.com/peer"
	ownerAnnotation = "example.com/owner"
	byOwner         = "owner"
)

type mirrors struct{ client.Client }

func reconcileMirrors(manager ctrl.Manager) error {
	ownerUID := func(replica client.Object) []string { return []string{replica.GetLabels()[ownerLabel]} }
	if err := manager.GetFieldIndexer().IndexField(context.Background(), &corev1.ConfigMap{}, byOwner, ownerUID); err != nil {
		return err
	}
	return ctrl.NewControllerManagedBy(manager).
		For(&Mirror{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(ownerOf), builder.WithPredicates(notOnCreate)).
		Complete(mirrors{manager.GetClient()})
}

// An ownerReference cannot cross namespaces, so an annotation names the Mirror.
func ownerOf(_ context.Context, replica client.Object) []ctrl.Request {
	owner, err := toolscache.ParseObjectName(replica.GetAnnotations()[ownerAnnotation])
	if err != nil || owner.Name == "" {
		return nil
	}
	return []ctrl.Request{{NamespacedName: owner.AsNamespacedName()}}
}

func (r mirrors) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var mirror Mirror
	if err := r.Get(ctx, request.NamespacedName, &mirror); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if mirror.DeletionTimestamp != nil {
		if err := r.keepCopies(ctx, &mirror, nil); err != nil {
			return ctrl.Result{}, err
		}
		return ctrl.Result{}, client.IgnoreNotFound(r.changeFinalizer(ctx, &mirror, controllerutil.RemoveFinalizer))
	}
	if err := r.changeFinalizer(ctx, &mirror, controllerutil.AddFinalizer); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if err := r.keepCopies(ctx, &mirror, mirror.Spec.Targets); err != nil {
		return ctrl.Result{}, err
	}
	return ctrl.Result{}, report(ctx, r, &mirror, &mirror.Status, true)
}

func (r mirrors) changeFinalizer(ctx context.Context, mirror *Mirror, change func(client.Object, string) bool) error {
	before := mirror.deepCopy()
	if !change(mirror, finalizer) {
		return nil
	}
	return r.Patch(ctx, mirror, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}), fieldManager)
}

// keepCopies applies the copies that are missing or differ in these namespaces, and deletes all others, at once.
func (r mirrors) keepCopies(ctx context.Context, mirror *Mirror, targets []string) error {
	var live corev1.ConfigMapList
	if err := r.List(ctx, &live, client.MatchingFields{byOwner: string(mirror.UID)}); err != nil {
		return err
	}
	name := cmp.Or(mirror.Spec.ConfigMapName, mirror.Name)
	isCurrent := map[string]bool{}
	var writes errgroup.Group
	for _, replica := range live.Items {
		if replica.Name == name && slices.Contains(targets, replica.Namespace) {
			isCurrent[replica.Namespace] = maps.Equal(replica.Data, mirror.Spec.Data)
		} else {
			writes.Go(func() error { return client.IgnoreNotFound(r.Delete(ctx, &replica)) })
		}
	}
	for _, target := range targets {
		if isCurrent[target] {
			continue
		}
		replica := corev1ac.ConfigMap(name, target).
			WithLabels(map[string]string{ownerLabel: string(mirror.UID)}).
			WithAnnotations(map[string]string{ownerAnnotation: client.ObjectKeyFromObject(mirror).String()}).
			WithData(mirror.Spec.Data)
		writes.Go(func() error { return r.Apply(ctx, replica, fieldManager, client.ForceOwnership) })
	}
	return writes.Wait()
}
