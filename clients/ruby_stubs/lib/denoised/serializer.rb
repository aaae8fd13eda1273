# frozen_string_literal: true

require "active_job/arguments"
require "active_job/serializers"

module Denoised
  # Lets a Job, or any part of one, be an ActiveJob argument. Image bytes are left out.
  # Queues store this class's name.
  class Serializer < ActiveJob::Serializers::ObjectSerializer
    TYPES = [Job, Image, Spec, Adapter, Estimate, Progress, Failure, Timings].to_h { |type| [type.name, type] }.freeze
    private_constant :TYPES

    def klass = Value
    def serialize?(argument) = TYPES.value?(argument.class)

    def serialize(value)
      super("type" => value.class.name, "attributes" => ActiveJob::Arguments.serialize([value.to_h]))
    end

    def deserialize(stored)
      TYPES.fetch(stored["type"]).new(**ActiveJob::Arguments.deserialize(stored["attributes"]).first)
    end

    ActiveJob::Serializers.add_serializers(self)
  end
end
