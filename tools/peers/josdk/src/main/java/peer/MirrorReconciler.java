package peer;

import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.javaoperatorsdk.operator.api.config.informer.Informer;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ControllerConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import io.javaoperatorsdk.operator.api.reconciler.Workflow;
import io.javaoperatorsdk.operator.api.reconciler.dependent.Dependent;
import io.javaoperatorsdk.operator.processing.dependent.CRUDKubernetesBulkDependentResource;
import io.javaoperatorsdk.operator.processing.dependent.kubernetes.KubernetesDependent;
import io.javaoperatorsdk.operator.processing.dependent.kubernetes.KubernetesDependentResource;
import io.javaoperatorsdk.operator.processing.event.ResourceID;
import java.util.Map;
import java.util.Objects;
import java.util.stream.Collectors;

/** Keeps a copy of a Mirror's data in each of its targets, as one managed bulk dependent. */
@ControllerConfiguration(finalizerName = "example.com/peer", fieldManager = Main.FIELD_MANAGER)
@Workflow(dependents = @Dependent(type = MirrorReconciler.Copies.class))
public class MirrorReconciler implements Reconciler<Mirror> {
  @Override
  public UpdateControl<Mirror> reconcile(Mirror mirror, Context<Mirror> context) {
    return Status.report(mirror, new Mirror(), true);
  }

  /** It is not garbage collected, so the SDK maps by annotations, and adds the finalizer. */
  @KubernetesDependent(informer = @Informer(labelSelector = Main.OWNER))
  public static class Copies extends KubernetesDependentResource<ConfigMap, Mirror>
      implements CRUDKubernetesBulkDependentResource<ConfigMap, Mirror> {
    @Override
    public Map<ResourceID, ConfigMap> desiredResources(Mirror mirror, Context<Mirror> context) {
      return mirror.getSpec().targets().stream()
          .distinct()
          .map(target -> copy(mirror, target))
          .collect(Collectors.toMap(ResourceID::fromResource, copy -> copy));
    }

    @Override
    public Map<ResourceID, ConfigMap> getSecondaryResources(
        Mirror mirror, Context<Mirror> context) {
      return context
          .getSecondaryResourcesAsStream(ConfigMap.class)
          .collect(Collectors.toMap(ResourceID::fromResource, copy -> copy));
    }

    private static ConfigMap copy(Mirror mirror, String target) {
      var spec = mirror.getSpec();
      return new ConfigMapBuilder()
          .withNewMetadata()
          .withName(
              Objects.requireNonNullElse(spec.configMapName(), mirror.getMetadata().getName()))
          .withNamespace(target)
          .addToLabels(Main.OWNER, mirror.getMetadata().getUid())
          .endMetadata()
          .addToData(spec.data())
          .build();
    }
  }
}
