# frozen_string_literal: true

class PictureChannel < ActionCable::Channel::Base
  def self.publish(picture, status)
    Rails.cache.write([:status, picture.id], status, expires_in: 1.minute)
    broadcast_to(picture, status)
  end

  def subscribed
    @picture = Picture.find_by(id: params[:id], visitor: connection.visitor)
    @picture ? stream_for(@picture) : reject
  end

  # A page asks for this on connecting, to catch up on what it missed.
  def refresh
    latest = Rails.cache.read([:status, @picture.id]) unless @picture.reload.finished?
    transmit(latest || @picture.status)
  end
end
