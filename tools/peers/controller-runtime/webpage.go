package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	appsv1ac "k8s.io/client-go/applyconfigurations/apps/v1"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	metav1ac "k8s.io/client-go/applyconfigurations/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
)

const (
	pageLabel      = "examples.reconcilia.dev/webpage"
	htmlAnnotation = "examples.reconcilia.dev/html"
)

// The dependents are in the WebPage's namespace, so the garbage collector deletes them, and there is no finalizer.
type webPages struct{ client.Client }

func reconcileWebPages(manager ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(manager).
		For(&WebPage{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		Owns(&corev1.ConfigMap{}, builder.WithPredicates(notOnCreate)).
		Owns(&corev1.Service{}, builder.WithPredicates(notOnCreate)).
		Owns(&appsv1.Deployment{}, builder.WithPredicates(notOnCreate)).
		Complete(webPages{manager.GetClient()})
}

func (r webPages) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var (
		page    WebPage
		html    corev1.ConfigMap
		pods    appsv1.Deployment
		service corev1.Service
	)
	if err := r.Get(ctx, request.NamespacedName, &page); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	for _, live := range []client.Object{&html, &pods, &service} {
		if err := r.Get(ctx, request.NamespacedName, live); client.IgnoreNotFound(err) != nil {
			return ctrl.Result{}, err
		}
	}
	apply := func(desired runtime.ApplyConfiguration) error {
		return r.Apply(ctx, desired, fieldManager, client.ForceOwnership)
	}
	if !maps.Equal(html.Data, page.files()) {
		if err := apply(page.configMap()); err != nil {
			return ctrl.Result{}, err
		}
	}
	var writes errgroup.Group
	isCurrent := page.isServedBy(&pods)
	if !isCurrent {
		writes.Go(func() error { return apply(page.deployment()) })
	}
	if !maps.Equal(service.Spec.Selector, page.podLabels()) {
		writes.Go(func() error { return apply(page.service()) })
	}
	if err := writes.Wait(); err != nil {
		return ctrl.Result{}, err
	}
	isReady := isCurrent && pods.Status.ObservedGeneration == pods.Generation &&
		pods.Status.UpdatedReplicas == page.Spec.Replicas && pods.Status.AvailableReplicas == page.Spec.Replicas
	return ctrl.Result{}, report(ctx, r, &page, &page.Status, isReady)
}

// isServedBy compares just the fields that the spec decides.
func (p *WebPage) isServedBy(live *appsv1.Deployment) bool {
	template := live.Spec.Template
	return len(template.Spec.Containers) > 0 && *live.Spec.Replicas == p.Spec.Replicas &&
		template.Annotations[htmlAnnotation] == p.digest() && template.Spec.Containers[0].Image == p.Spec.Image &&
		template.Spec.Containers[0].Resources.Requests.Cpu().Equal(p.Spec.CPU)
}

func (p *WebPage) files() map[string]string     { return map[string]string{"index.html": p.Spec.HTML} }
func (p *WebPage) labels() map[string]string    { return map[string]string{ownerLabel: string(p.UID)} }
func (p *WebPage) podLabels() map[string]string { return map[string]string{pageLabel: p.Name} }

func (p *WebPage) digest() string {
	return fmt.Sprintf("SHA256:%x", sha256.Sum256([]byte(p.Spec.HTML)))
}

func (p *WebPage) reference() *metav1ac.OwnerReferenceApplyConfiguration {
	return metav1ac.OwnerReference().WithAPIVersion(groupVersion.String()).WithKind("WebPage").
		WithName(p.Name).WithUID(p.UID).WithController(true).WithBlockOwnerDeletion(true)
}

func (p *WebPage) configMap() *corev1ac.ConfigMapApplyConfiguration {
	return corev1ac.ConfigMap(p.Name, p.Namespace).WithLabels(p.labels()).WithOwnerReferences(p.reference()).
		WithData(p.files())
}

func (p *WebPage) service() *corev1ac.ServiceApplyConfiguration {
	port := corev1ac.ServicePort().WithPort(80).WithTargetPort(intstr.FromString("http"))
	return corev1ac.Service(p.Name, p.Namespace).WithLabels(p.labels()).WithOwnerReferences(p.reference()).
		WithSpec(corev1ac.ServiceSpec().WithSelector(p.podLabels()).WithPorts(port))
}

func (p *WebPage) deployment() *appsv1ac.DeploymentApplyConfiguration {
	container := corev1ac.Container().WithName("server").WithImage(p.Spec.Image).
		WithPorts(corev1ac.ContainerPort().WithName("http").WithContainerPort(8080)).
		WithVolumeMounts(corev1ac.VolumeMount().WithName("html").WithMountPath("/usr/share/nginx/html")).
		WithSecurityContext(corev1ac.SecurityContext().WithAllowPrivilegeEscalation(false).
			WithCapabilities(corev1ac.Capabilities().WithDrop("ALL")))
	if !p.Spec.CPU.IsZero() {
		container.WithResources(corev1ac.ResourceRequirements().WithRequests(corev1.ResourceList{"cpu": p.Spec.CPU}))
	}
	pod := corev1ac.PodSpec().WithContainers(container).
		WithVolumes(corev1ac.Volume().WithName("html").WithConfigMap(corev1ac.ConfigMapVolumeSource().WithName(p.Name))).
		WithSecurityContext(corev1ac.PodSecurityContext().WithRunAsNonRoot(true).WithRunAsUser(101).
			WithSeccompProfile(corev1ac.SeccompProfile().WithType(corev1.SeccompProfileTypeRuntimeDefault)))
	template := corev1ac.PodTemplateSpec().WithLabels(p.podLabels()).
		WithAnnotations(map[string]string{htmlAnnotation: p.digest()}).WithSpec(pod)
	return appsv1ac.Deployment(p.Name, p.Namespace).WithLabels(p.labels()).WithOwnerReferences(p.reference()).
		WithSpec(appsv1ac.DeploymentSpec().WithReplicas(p.Spec.Replicas).WithTemplate(template).
			WithSelector(metav1ac.LabelSelector().WithMatchLabels(p.podLabels())))
}
